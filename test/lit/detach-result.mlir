// RUN: %opt %s --emit=annotated --stablehlo-to-linalg --detach-result | FileCheck %s

// CHECK-LABEL: func.func @kernel
// CHECK-SAME: %[[OUT:arg2]]: tensor<8xf32>
// CHECK-SAME: sparse_jit.initial = 0.0
// CHECK-NEXT: linalg.generic {{.*}} outs(%[[OUT]]
func.func @kernel(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4xf32>) -> tensor<8xf32>
    attributes {sparse_jit.result = "dense"} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// CHECK-LABEL: func.func @not_a_kernel
// CHECK-NOT: %arg2
// CHECK: linalg.fill
func.func @not_a_kernel(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4xf32>) -> tensor<8xf32> {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// expected-error @below {{unknown kind of result 'other'}}
func.func @unknown(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4xf32>) -> tensor<8xf32>
    attributes {sparse_jit.result = "other"} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}
