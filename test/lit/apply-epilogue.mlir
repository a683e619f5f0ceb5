// RUN: %opt %s --emit=sparsified --bind-buffers --apply-epilogue -p canonicalize | FileCheck %s

// A bias for each column is loaded as a vector, and a scale for each row is broadcast.
// CHECK: func.func @kernel
// CHECK: %[[SUMS:.*]] = scf.for {{.*}} -> (vector<16xf32>)
// CHECK: arith.remui %{{.*}}, %c16
// CHECK: %[[BIAS:.*]] = vector.load {{.*}} vector<16xf32>
// CHECK: %[[SCALE:.*]] = memref.load
// CHECK: %[[BIASED:.*]] = arith.addf %{{.*}}, %[[BIAS]]
// CHECK: %[[LANES:.*]] = vector.broadcast %[[SCALE]]
// CHECK: %[[SCALED:.*]] = arith.mulf %[[BIASED]], %[[LANES]]
// CHECK: vector.store %[[SCALED]]
// CHECK-NOT: func.func
func.func @product(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4x16xf32>) -> tensor<8x16xf32>
    attributes {sparse_jit.result = "dense", sparse_jit.width = 16} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4x16xf32>) -> tensor<8x16xf32>
  return %0 : tensor<8x16xf32>
}
func.func @epilogue(%sum: tensor<f32>, %bias: tensor<f32> {sparse_jit.reach = array<i64: 1, 16>},
    %scale: tensor<f32> {sparse_jit.reach = array<i64: 16, 0>}) -> tensor<f32> attributes {sparse_jit.epilogue} {
  %0 = stablehlo.add %sum, %bias : tensor<f32>
  %1 = stablehlo.multiply %0, %scale : tensor<f32>
  return %1 : tensor<f32>
}
