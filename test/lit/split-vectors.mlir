// RUN: %opt %s --split-vectors | FileCheck %s

// CHECK-LABEL: func.func @odd
// CHECK: scf.for {{.*}} -> (vector<64xf32>, vector<16xf32>)
// CHECK: vector.load {{.*}} vector<64xf32>
// CHECK: arith.constant 64 : index
// CHECK: vector.load {{.*}} vector<16xf32>
// CHECK-NOT: vector<80xf32>
// CHECK-COUNT-2: vector.reduction
// CHECK: arith.addf {{.*}} : f32
module attributes {sparse_jit.launch} {
  func.func @odd(%end: index, %step: index, %x: memref<?xf32>) -> f32 {
    %zero = arith.constant dense<0.0> : vector<80xf32>
    %sum = scf.for %at = %step to %end step %step iter_args(%s = %zero) -> vector<80xf32> {
      %0 = vector.load %x[%at] : memref<?xf32>, vector<80xf32>
      %1 = arith.addf %s, %0 : vector<80xf32>
      scf.yield %1 : vector<80xf32>
    }
    %total = vector.reduction <add>, %sum : vector<80xf32> into f32
    return %total : f32
  }
}

// -----

// CHECK-LABEL: func.func @power_of_two
// CHECK-NEXT: vector.load {{.*}} vector<64xf32>
// CHECK-NEXT: vector.store
module attributes {sparse_jit.launch} {
  func.func @power_of_two(%at: index, %x: memref<?xf32>) {
    %0 = vector.load %x[%at] : memref<?xf32>, vector<64xf32>
    vector.store %0, %x[%at] : memref<?xf32>, vector<64xf32>
    return
  }
}
