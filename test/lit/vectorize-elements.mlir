// RUN: %opt %s --emit=annotated --stablehlo-to-linalg --detach-result --order-loops --vectorize-elements | FileCheck %s

// CHECK-LABEL: func.func @tiles
// CHECK-SAME: tensor<4xvector<32xf32>> {sparse_jit.buffer = tensor<4x80xf32>, sparse_jit.lane_axis = 1
// CHECK-NEXT: ["parallel", "reduction"]
// CHECK: vector.broadcast {{.*}} : f32 to vector<32xf32>
func.func @tiles(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4x80xf32>) -> tensor<8x80xf32>
    attributes {sparse_jit.result = "dense", sparse_jit.width = 32} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4x80xf32>) -> tensor<8x80xf32>
  return %0 : tensor<8x80xf32>
}

// -----

// CHECK-LABEL: func.func @no_dense_loop
// CHECK-NOT: vector
// CHECK: return
func.func @no_dense_loop(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4xf32>) -> tensor<8xf32>
    attributes {sparse_jit.result = "dense"} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// CHECK-LABEL: func.func @scatter_stays_scalar
// CHECK-NOT: vector
// CHECK: return
func.func @scatter_stays_scalar(%a: tensor<8x4xf32> {sparse_jit.format = "csc"}, %x: tensor<4x16xf32>) -> tensor<8x16xf32>
    attributes {sparse_jit.result = "dense"} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4x16xf32>) -> tensor<8x16xf32>
  return %0 : tensor<8x16xf32>
}
