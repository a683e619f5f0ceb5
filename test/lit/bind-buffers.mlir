// RUN: %opt %s --emit=sparsified --bind-buffers -p canonicalize | FileCheck %s

// CHECK: sparse_jit.launch = {{.*}}rows = 8 {{.*}}tiles = 3
// CHECK: func.func @kernel(%[[BEGIN:arg0]]: index, %[[END:arg1]]: index, %{{.*}}: index, %{{.*}}: memref<?xi8>
// CHECK-NOT: tensor
// CHECK: scf.for %{{.*}} = %[[BEGIN]] to %[[END]]
// CHECK: vector.load {{.*}} vector<32xf32>
// CHECK: vector.store
func.func @tiles(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4x80xf32>) -> tensor<8x80xf32>
    attributes {sparse_jit.result = "dense", sparse_jit.width = 32} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4x80xf32>) -> tensor<8x80xf32>
  return %0 : tensor<8x80xf32>
}

// -----

// Many rows go through all tiles a band at a time, unless a packed tile is to be reused.
// CHECK: sparse_jit.launch = {{.*}}band = 16
func.func @bands(%a: tensor<2000x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4x80xf32>) -> tensor<2000x80xf32>
    attributes {sparse_jit.result = "dense", sparse_jit.width = 32} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<2000x4xf32>, tensor<4x80xf32>) -> tensor<2000x80xf32>
  return %0 : tensor<2000x80xf32>
}

// -----

// CHECK: sparse_jit.launch = {{.*}}band = 0
func.func @packed(%a: tensor<2000x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4x80xf32>) -> tensor<2000x80xf32>
    attributes {sparse_jit.result = "dense", sparse_jit.width = 32, sparse_jit.pack} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<2000x4xf32>, tensor<4x80xf32>) -> tensor<2000x80xf32>
  return %0 : tensor<2000x80xf32>
}

// -----

// A scatter is one task.
// CHECK: sparse_jit.launch = {{.*}}rows = 0
func.func @scatter(%a: tensor<8x4xf32> {sparse_jit.format = "coo"}, %x: tensor<4xf32>) -> tensor<8xf32>
    attributes {sparse_jit.result = "dense"} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// CHECK-NOT: sparse_jit.launch
// CHECK: func.func @not_a_kernel
// CHECK: sparse_tensor.positions
func.func @not_a_kernel(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4xf32>) -> tensor<8xf32> {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// The tiles of all batches are tasks. The last part of the sum starts after what it would repeat.
// CHECK: sparse_jit.launch = {{.*}}rows = 3 {{.*}}tiles = 10
// CHECK: scf.for %{{.*}} = %arg0 to %arg1
// CHECK: scf.for %{{.*}} = %{{[0-9]+}} to %c9
// CHECK: vector.load {{.*}} vector<16xf32>
func.func @strips(%a: tensor<3x9x4xf32> {sparse_jit.format = "strips"}, %x: tensor<9x32xf32>) -> tensor<3x4x32xf32>
    attributes {sparse_jit.result = "dense", sparse_jit.width = 16,
                sparse_jit.strides = array<i64: 5, 11, 2, 99, 1, 11, 288, 32>} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<3x9x4xf32>, tensor<9x32xf32>) -> tensor<3x4x32xf32>
  return %0 : tensor<3x4x32xf32>
}
