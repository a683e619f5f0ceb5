// RUN: %opt %s --check-bounds | FileCheck %s

// CHECK-LABEL: func.func @kernel
// CHECK: memref.dim %arg4
// CHECK: scf.if %[[OUTSIDE:[0-9]+]]
// CHECK: memref.store %{{.*}}, %arg3
// CHECK: %[[SAFE:.*]] = arith.select %[[OUTSIDE]], %{{.*}}, %arg0
// CHECK-NEXT: memref.load %arg4[%[[SAFE]]]
module attributes {sparse_jit.launch} {
  func.func @kernel(%begin: index, %end: index, %tile: index, %scratch: memref<?xi8>, %x: memref<?xf32>) -> f32 {
    %0 = memref.load %x[%begin] : memref<?xf32>
    return %0 : f32
  }
}

// -----

// CHECK-LABEL: func.func @not_bound
// CHECK-NEXT: memref.load
func.func @not_bound(%at: index, %x: memref<?xf32>) -> f32 {
  %0 = memref.load %x[%at] : memref<?xf32>
  return %0 : f32
}
