// RUN: %opt %s --emit=sparsified --bind-buffers --compensate-sums -p canonicalize | FileCheck %s

// CHECK: arith.cmpi slt, {{.*}}, %c128
// CHECK: %[[HEAD:[0-9]+]] = scf.for {{.*}} step %c1 {{.*}} -> (f32)
// CHECK: %[[TOTAL:[0-9]+]]:2 = scf.for {{.*}} step %c32 iter_args(%{{.*}} = %[[HEAD]], {{.*}} -> (f32, f32)
// CHECK: scf.for {{.*}} step %c1 {{.*}} -> (f32)
// CHECK-COUNT-3: arith.subf
// CHECK: memref.store %[[TOTAL]]#0
func.func @asked(%a: tensor<8x40xf32> {sparse_jit.format = "csr"}, %x: tensor<40xf32>) -> tensor<8xf32>
    attributes {sparse_jit.result = "dense", sparse_jit.block = 32} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x40xf32>, tensor<40xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// CHECK: func.func @kernel
// CHECK-NOT: arith.subf
// CHECK: memref.store
func.func @not_asked(%a: tensor<8x40xf32> {sparse_jit.format = "csr"}, %x: tensor<40xf32>) -> tensor<8xf32>
    attributes {sparse_jit.result = "dense"} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x40xf32>, tensor<40xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}
