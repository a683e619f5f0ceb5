// RUN: %opt %s --emit=llvm | FileCheck %s

// CHECK: loop_unroll<disable = true>
// CHECK: llvm.func @kernel({{.*}}"prefer-vector-width"
// CHECK: llvm.fmul {{.*}}contract{{.*}} vector<16xf32>
// CHECK-NOT: call @malloc
func.func @bound(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4x16xf32>) -> tensor<8x16xf32>
    attributes {sparse_jit.result = "dense"} {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4x16xf32>) -> tensor<8x16xf32>
  return %0 : tensor<8x16xf32>
}

// -----

// Any other function goes through upstream's whole pipeline.
// CHECK: llvm.func @plain
// CHECK: llvm.call @malloc
func.func @plain(%a: tensor<8x4xf32> {sparse_jit.format = "csr"}, %x: tensor<4xf32>) -> tensor<8xf32> {
  %0 = stablehlo.dot_general %a, %x, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}
