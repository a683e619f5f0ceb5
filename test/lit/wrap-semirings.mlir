// RUN: %opt %s --emit=annotated --stablehlo-to-linalg --wrap-semirings | FileCheck %s

// CHECK-LABEL: func.func @unary
// CHECK: sparse_tensor.unary
// CHECK-NEXT: present
// CHECK: math.tan
func.func @unary(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}) -> tensor<8x4xf32> {
  %0 = stablehlo.tan %a : tensor<8x4xf32>
  return %0 : tensor<8x4xf32>
}

// -----

// CHECK-LABEL: func.func @largest_stored
// CHECK: sparse_tensor.reduce
// CHECK: arith.maximumf
func.func @largest_stored(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}) -> tensor<8xf32>
    attributes {sparse_jit.stored_only} {
  %low = stablehlo.constant dense<-1.0e30> : tensor<f32>
  %0 = stablehlo.reduce(%a init: %low) applies stablehlo.maximum across dimensions = [1] : (tensor<8x4xf32>, tensor<f32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// CHECK-LABEL: func.func @modelled_upstream
// CHECK-NOT: sparse_tensor
// CHECK: return
func.func @modelled_upstream(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4xf32>) -> tensor<8xf32> {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

func.func @largest(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}) -> tensor<8xf32> {
  %low = stablehlo.constant dense<-1.0e30> : tensor<f32>
  // expected-error @below {{would skip the unstored zeros}}
  %0 = stablehlo.reduce(%a init: %low) applies stablehlo.maximum across dimensions = [1] : (tensor<8x4xf32>, tensor<f32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}
