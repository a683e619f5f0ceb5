// RUN: %opt %s --emit=sparsified --bind-buffers --jam-entries -p canonicalize | FileCheck %s

// CHECK: scf.for {{.*}} step %c4 {
// CHECK: scf.for {{.*}} -> (vector<{{[0-9]+}}xf32>, vector<{{[0-9]+}}xf32>, vector<{{[0-9]+}}xf32>, vector<{{[0-9]+}}xf32>)
// CHECK-NOT: vector.reduction
// CHECK-COUNT-4: vector.extract
// CHECK: scf.for {{.*}} step %c1 {
// CHECK: scf.for {{.*}} -> (vector<{{[0-9]+}}xf32>)
// CHECK: vector.reduction
func.func @sampled(%m: tensor<8x4xf32> {sparse_jit.format = "csr"}, %u: tensor<8x64xf32>, %v: tensor<4x64xf32>) -> tensor<8x4xf32>
    attributes {sparse_jit.result = "sampled"} {
  %0 = stablehlo.dot_general %u, %v, contracting_dims = [1] x [1] : (tensor<8x64xf32>, tensor<4x64xf32>) -> tensor<8x4xf32>
  %1 = stablehlo.multiply %m, %0 : tensor<8x4xf32>
  return %1 : tensor<8x4xf32>
}

// -----

// The entries of a product add to the same sums.
// CHECK-NOT: step %c4
// CHECK: vector.store
func.func @product(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4x16xf32>) -> tensor<8x16xf32>
    attributes {sparse_jit.result = "dense"} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4x16xf32>) -> tensor<8x16xf32>
  return %0 : tensor<8x16xf32>
}
