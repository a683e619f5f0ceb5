// RUN: %opt %s --emit=sparsified --flatten-merges | FileCheck %s

// The three cases of a sum become one store, and the rows advance by arithmetic.
// CHECK-LABEL: func.func @sum
// CHECK: scf.condition
// CHECK-NOT: scf.if
// CHECK: %[[BOTH:[0-9]+]] = arith.addf
// CHECK-NOT: scf.if
// CHECK: %[[VALUE:[0-9]+]] = arith.select %{{.*}}, %[[BOTH]], %{{.*}} : f32
// CHECK-NEXT: scf.if
// CHECK-NEXT: memref.store %[[VALUE]]
// CHECK-NOT: scf.if
// CHECK-COUNT-2: arith.index_castui %{{.*}} : i1 to index
// CHECK: scf.yield
func.func @sum(%a: tensor<8x40xf32> {sparse_jit.format = "csr"}, %b: tensor<8x40xf32> {sparse_jit.format = "csr"}) -> tensor<8x40xf32>
    attributes {sparse_jit.result = "count"} {
  %0 = stablehlo.add %a, %b : tensor<8x40xf32>
  return %0 : tensor<8x40xf32>
}

// -----

// A product has one case, of which only the store stays behind the branch.
// CHECK-LABEL: func.func @product
// CHECK: scf.condition
// CHECK: arith.mulf
// CHECK: scf.if
// CHECK-NEXT: memref.store
func.func @product(%a: tensor<8x40xf32> {sparse_jit.format = "csr"}, %b: tensor<8x40xf32> {sparse_jit.format = "csr"}) -> tensor<8x40xf32>
    attributes {sparse_jit.result = "count"} {
  %0 = stablehlo.multiply %a, %b : tensor<8x40xf32>
  return %0 : tensor<8x40xf32>
}

// -----

// A division may trap where its case does not hold.
// CHECK-LABEL: func.func @division
// CHECK: scf.condition
// CHECK: scf.if
// CHECK-NEXT: arith.divsi
func.func @division(%out: memref<?xi32>, %x: i32, %y: i32, %one: i1, %other: i1) {
  %c0 = arith.constant 0 : index
  scf.while : () -> () {
    scf.condition(%other)
  } do {
    scf.if %one {
      %0 = arith.divsi %x, %y : i32
      memref.store %0, %out[%c0] : memref<?xi32>
    } else {
      scf.if %other {
        memref.store %x, %out[%c0] : memref<?xi32>
      }
    }
    scf.yield
  }
  return
}
