// RUN: %opt %s --emit=sparsified --apply-term --bind-buffers -p canonicalize | FileCheck %s

// The loop over a row's entries takes the maximum of the term. The third operand is read by entry.
// CHECK: func.func @kernel
// CHECK: scf.for
// CHECK: scf.for %[[ENTRY:arg[0-9]+]] = {{.*}} -> (vector<16xf32>)
// CHECK: %[[X:.*]] = vector.load
// CHECK: %[[BOUND:.*]] = memref.load %{{.*}}%[[ENTRY]]
// CHECK-NOT: arith.mulf
// CHECK: %[[SUM:.*]] = arith.addf %{{.*}}, %[[X]]
// CHECK: %[[TERM:.*]] = arith.minimumf %[[SUM]]
// CHECK: arith.maximumf %{{.*}}, %[[TERM]]
// CHECK-NOT: func.func
func.func @pool(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4x16xf32>,
    %bound: tensor<8x4xf32> {sparse_jit.values = "entries"}) -> tensor<8x16xf32>
    attributes {sparse_jit.result = "dense", sparse_jit.width = 16, sparse_jit.stored_only} {
  %low = stablehlo.constant dense<0xFF800000> : tensor<f32>
  %0 = stablehlo.broadcast_in_dim %a, dims = [0, 1] : (tensor<8x4xf32>) -> tensor<8x4x16xf32>
  %1 = stablehlo.broadcast_in_dim %x, dims = [1, 2] : (tensor<4x16xf32>) -> tensor<8x4x16xf32>
  %2 = stablehlo.broadcast_in_dim %bound, dims = [0, 1] : (tensor<8x4xf32>) -> tensor<8x4x16xf32>
  %3 = stablehlo.multiply %0, %1 : tensor<8x4x16xf32>
  %4 = stablehlo.multiply %3, %2 : tensor<8x4x16xf32>
  %5 = stablehlo.reduce(%4 init: %low) applies stablehlo.maximum across dimensions = [1] : (tensor<8x4x16xf32>, tensor<f32>) -> tensor<8x16xf32>
  return %5 : tensor<8x16xf32>
}
func.func @term(%a: tensor<f32>, %x: tensor<f32>, %bound: tensor<f32>) -> tensor<f32> attributes {sparse_jit.term} {
  %0 = stablehlo.add %a, %x : tensor<f32>
  %1 = stablehlo.minimum %0, %bound : tensor<f32>
  return %1 : tensor<f32>
}
