// RUN: %opt %s --emit=sparsified --bind-buffers --split-sums -p canonicalize | FileCheck %s

// CHECK: %[[PARTS:[0-9]+]]:4 = scf.for {{.*}} step %c4 {{.*}} -> (f32, f32, f32, f32)
// CHECK-COUNT-4: arith.mulf
// CHECK: arith.addf %[[PARTS]]#0, %[[PARTS]]#1
// CHECK: scf.for {{.*}} step %c1 {{.*}} -> (f32)
func.func @asked(%a: tensor<8x40xf32> {sparse_jit.format = "csr"}, %x: tensor<40xf32>) -> tensor<8xf32>
    attributes {sparse_jit.result = "dense", sparse_jit.sums = 4} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x40xf32>, tensor<40xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// CHECK: func.func @kernel
// CHECK-NOT: step %c4
// CHECK: memref.store
func.func @not_asked(%a: tensor<8x40xf32> {sparse_jit.format = "csr"}, %x: tensor<40xf32>) -> tensor<8xf32>
    attributes {sparse_jit.result = "dense"} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x40xf32>, tensor<40xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}
