// RUN: %opt %s --emit=annotated --stablehlo-to-linalg --fuse-generics | FileCheck %s

// CHECK-LABEL: func.func @map_into_product
// CHECK: linalg.generic
// CHECK: math.tanh
// CHECK-NEXT: arith.mulf
// CHECK-NOT: linalg.generic
func.func @map_into_product(%a: tensor<4x8xf32> {sparse_jit.format = "csr"}, %x: tensor<4xf32>) -> tensor<8xf32> {
  %0 = stablehlo.tanh %a : tensor<4x8xf32>
  %1 = stablehlo.transpose %0, dims = [1, 0] : (tensor<4x8xf32>) -> tensor<8x4xf32>
  %2 = stablehlo.dot_general %1, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return %2 : tensor<8xf32>
}

// -----

// CHECK-LABEL: func.func @mask_into_product
// CHECK: linalg.generic {{.*}}["parallel", "parallel", "reduction"]{{.*}} ins(%arg0, %arg1, %arg2
// CHECK-NOT: linalg.generic
func.func @mask_into_product(%m: tensor<8x8xf32> {sparse_jit.format = "csr"}, %u: tensor<8x4xf32>, %v: tensor<8x4xf32>) -> tensor<8x8xf32> {
  %0 = stablehlo.dot_general %u, %v, contracting_dims = [1] x [1] : (tensor<8x4xf32>, tensor<8x4xf32>) -> tensor<8x8xf32>
  %1 = stablehlo.multiply %m, %0 : tensor<8x8xf32>
  return %1 : tensor<8x8xf32>
}

// -----

// CHECK-LABEL: func.func @dense_arithmetic_stays_outside
// CHECK: math.exp
// CHECK-NEXT: linalg.yield
// CHECK: linalg.generic
func.func @dense_arithmetic_stays_outside(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4xf32>) -> tensor<8xf32> {
  %0 = stablehlo.exponential %x : tensor<4xf32>
  %1 = stablehlo.dot_general %a, %0, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return %1 : tensor<8xf32>
}
