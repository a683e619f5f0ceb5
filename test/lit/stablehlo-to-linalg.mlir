// RUN: %opt %s --stablehlo-to-linalg | FileCheck %s

#csr = #sparse_tensor.encoding<{map = (i, j) -> (i : dense, j : compressed)}>

// CHECK-LABEL: func.func @product
// CHECK: %[[ZEROS:.*]] = linalg.fill
// CHECK: linalg.generic {{.*}}["parallel", "reduction"]{{.*}}#sparse>, tensor<4xf32>) outs(%[[ZEROS]]
// CHECK: arith.mulf
// CHECK-NEXT: arith.addf
func.func @product(%a: tensor<8x4xf32, #csr>, %x: tensor<4xf32>) -> tensor<8xf32> {
  %y = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0]
      : (tensor<8x4xf32, #csr>, tensor<4xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// CHECK-LABEL: func.func @unsigned
// CHECK-SAME: tensor<4xi8>
// CHECK: arith.maxui
// CHECK: arith.uitofp
func.func @unsigned(%x: tensor<4xui8>, %y: tensor<4xui8>) -> tensor<4xf32> {
  %0 = stablehlo.maximum %x, %y : tensor<4xui8>
  %1 = stablehlo.convert %0 : (tensor<4xui8>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// -----

// CHECK-LABEL: func.func @stays
// CHECK-NEXT: arith.addf
// CHECK-NEXT: return
func.func @stays(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = arith.addf %x, %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

func.func @no_rule(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{no lowering of stablehlo.custom_call}}
  %0 = stablehlo.custom_call @foo(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}
