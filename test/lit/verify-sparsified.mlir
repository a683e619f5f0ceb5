// RUN: %opt %s --emit=annotated --stablehlo-to-linalg --sparse-reinterpret-map --sparsification \
// RUN:   --verify-sparsified | FileCheck %s

// CHECK-LABEL: func.func @handled
// CHECK-NOT: Emitted from
// CHECK: return
func.func @handled(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4xf32>) -> tensor<8xf32> {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// The sparsifier has no rule for a division by what may be unstored.
func.func @left_behind(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<8x4xf32>) -> tensor<8x4xf32> {
  // expected-error @below {{the sparsifier could not handle this operation}}
  %0 = stablehlo.divide %x, %a : tensor<8x4xf32>
  return %0 : tensor<8x4xf32>
}
