// RUN: %opt %s --emit=annotated --stablehlo-to-linalg --detach-result --order-loops | FileCheck %s

// CHECK-LABEL: func.func @by_rows
// CHECK-SAME: sparse_jit.by_rows
// CHECK-NEXT: ["parallel", "reduction", "parallel"]{{.*}}sorted = true
func.func @by_rows(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4x16xf32>) -> tensor<8x16xf32>
    attributes {sparse_jit.result = "dense"} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4x16xf32>) -> tensor<8x16xf32>
  return %0 : tensor<8x16xf32>
}

// -----

// Tasks would race for the result, so no loop is given to them.
// CHECK-LABEL: func.func @by_columns
// CHECK-NOT: sparse_jit.by_rows
// CHECK: ["reduction", "parallel", "parallel"]
func.func @by_columns(%a: tensor<8x4xf32> {sparse_jit.format = "csc"}, %x: tensor<4x16xf32>) -> tensor<8x16xf32>
    attributes {sparse_jit.result = "dense"} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4x16xf32>) -> tensor<8x16xf32>
  return %0 : tensor<8x16xf32>
}

// -----

// CHECK-LABEL: func.func @not_a_kernel
// CHECK: ["parallel", "parallel", "reduction"]
// CHECK-NOT: sorted
func.func @not_a_kernel(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4x16xf32>) -> tensor<8x16xf32> {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4x16xf32>) -> tensor<8x16xf32>
  return %0 : tensor<8x16xf32>
}

// -----

// expected-error @below {{no loop order suits every operand}}
func.func @conflict(%a: tensor<4x4xf32> {sparse_jit.format = "csr"}, %b: tensor<4x4xf32> {sparse_jit.format = "csc"}) -> tensor<4x4xf32>
    attributes {sparse_jit.result = "dense"} {
  %0 = stablehlo.add %a, %b : tensor<4x4xf32>
  return %0 : tensor<4x4xf32>
}
