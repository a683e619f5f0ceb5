// RUN: %opt %s --emit=annotated --stablehlo-to-linalg --fuse-generics --wrap-semirings | FileCheck %s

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

// -----

// With stored_only, any body is one unary of the sparse operand, and reads the dense ones from there.
// CHECK-LABEL: func.func private @pool_body
// CHECK: arith.addf
// CHECK: arith.select
// CHECK-LABEL: func.func @pool
// CHECK: ^bb0(%[[A:.*]]: f32, %[[X:.*]]: f32, %[[TOTAL:.*]]: f32)
// CHECK-NEXT: %[[TERM:.*]] = sparse_tensor.unary %[[A]]
// CHECK: func.call @pool_body(%[[X]], %{{.*}})
// CHECK: sparse_tensor.reduce %[[TOTAL]], %[[TERM]]
func.func @pool(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4xf32>) -> tensor<8xf32>
    attributes {sparse_jit.result = "dense", sparse_jit.stored_only} {
  %low = stablehlo.constant dense<0xFF800000> : tensor<f32>
  %0 = stablehlo.broadcast_in_dim %x, dims = [1] : (tensor<4xf32>) -> tensor<8x4xf32>
  %1 = stablehlo.add %a, %0 : tensor<8x4xf32>
  %2 = stablehlo.compare GT, %1, %0 : (tensor<8x4xf32>, tensor<8x4xf32>) -> tensor<8x4xi1>
  %3 = stablehlo.select %2, %1, %0 : tensor<8x4xi1>, tensor<8x4xf32>
  %4 = stablehlo.reduce(%3 init: %low) applies stablehlo.maximum across dimensions = [1] : (tensor<8x4xf32>, tensor<f32>) -> tensor<8xf32>
  return %4 : tensor<8xf32>
}
