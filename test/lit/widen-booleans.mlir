// RUN: %opt %s --widen-booleans | FileCheck %s

// CHECK-LABEL: func.func @moved
// CHECK-SAME: tensor<8xi8>
// CHECK: arith.trunci
// CHECK: arith.extui
// CHECK: tensor.insert {{.*}} tensor<8xi8>
func.func @moved(%mask: tensor<8xi1>, %i: index, %j: index) -> tensor<8xi1> {
  %bit = tensor.extract %mask[%i] : tensor<8xi1>
  %0 = tensor.insert %bit into %mask[%j] : tensor<8xi1>
  return %0 : tensor<8xi1>
}
