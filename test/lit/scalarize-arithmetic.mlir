// RUN: %opt %s --scalarize-arithmetic --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @relu(%arg0: f32, %arg1: f32) -> f32
// CHECK: %[[SUM:.*]] = arith.addf %arg0, %arg1 : f32
// CHECK: arith.maximumf %[[SUM]], %{{.*}} : f32
func.func @relu(%sum: tensor<f32>, %bias: tensor<f32>) -> tensor<f32> attributes {sparse_jit.epilogue} {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.add %sum, %bias : tensor<f32>
  %1 = stablehlo.maximum %0, %zero : tensor<f32>
  return %1 : tensor<f32>
}

// -----

// expected-error @below {{an epilogue takes tensors of rank 0}}
func.func @ranked(%sum: tensor<4xf32>) -> tensor<4xf32> attributes {sparse_jit.epilogue} {
  return %sum : tensor<4xf32>
}
