// RUN: %opt %s --emit=annotated --stablehlo-to-linalg --fuse-generics --model-gaps | FileCheck %s

// CHECK-LABEL: func.func @keeps_zeros
// CHECK: sparse_tensor.unary
// CHECK: arith.maximumf
// CHECK: absent = {
// CHECK-NEXT: }
func.func @keeps_zeros(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}) -> tensor<8x4xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<8x4xf32>
  %0 = stablehlo.maximum %a, %zero : tensor<8x4xf32>
  return %0 : tensor<8x4xf32>
}

// -----

// CHECK-LABEL: func.func @fills_gaps
// CHECK: math.exp
// CHECK: absent = {
// CHECK-NEXT: arith.constant 1.0
func.func @fills_gaps(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}) -> tensor<8x4xf32> {
  %0 = stablehlo.exponential %a : tensor<8x4xf32>
  return %0 : tensor<8x4xf32>
}

// -----

// CHECK-LABEL: func.func @not_modelled
// CHECK: sparse_tensor.convert {{.*}} to tensor<8x4xf32>
// CHECK: arith.divf
func.func @not_modelled(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<8x4xf32>) -> tensor<8x4xf32> {
  %0 = stablehlo.divide %x, %a : tensor<8x4xf32>
  return %0 : tensor<8x4xf32>
}
