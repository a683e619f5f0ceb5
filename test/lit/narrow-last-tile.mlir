// RUN: %opt %s --narrow-last-tile | FileCheck %s

// CHECK-LABEL: func.func @kernel
// CHECK-NOT: sparse_jit.last_tile
// CHECK: scf.if
// CHECK: scf.for {{.*}} -> (vector<64xf32>)
// CHECK: vector.load {{.*}} vector<64xf32>
// CHECK: } else {
// CHECK-NOT: vector<64xf32>
// CHECK: arith.constant dense<1.{{0+}}e+00> : vector<16xf32>
// CHECK: scf.for {{.*}} -> (vector<16xf32>)
// CHECK: vector.load {{.*}} vector<16xf32>
// CHECK: vector.store {{.*}} vector<16xf32>
// CHECK: return
func.func @kernel(%begin: index, %end: index, %tile: index, %step: index, %x: memref<?xf32>)
    attributes {sparse_jit.last_tile = array<i64: 3, 64, 16>} {
  %one = arith.constant dense<1.0> : vector<64xf32>
  scf.for %row = %begin to %end step %step {
    %sum = scf.for %at = %begin to %row step %step iter_args(%s = %one) -> vector<64xf32> {
      %0 = vector.load %x[%at] : memref<?xf32>, vector<64xf32>
      %1 = arith.addf %s, %0 : vector<64xf32>
      scf.yield %1 : vector<64xf32>
    }
    vector.store %sum, %x[%row] : memref<?xf32>, vector<64xf32>
  }
  return
}

// -----

// CHECK-LABEL: func.func @whole_tiles
// CHECK-NOT: scf.if
func.func @whole_tiles(%begin: index, %end: index, %tile: index, %step: index, %x: memref<?xf32>) {
  scf.for %row = %begin to %end step %step {
    %0 = vector.load %x[%row] : memref<?xf32>, vector<64xf32>
    vector.store %0, %x[%end] : memref<?xf32>, vector<64xf32>
  }
  return
}
