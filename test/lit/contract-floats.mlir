// RUN: %opt %s --contract-floats | FileCheck %s

// CHECK: arith.mulf {{.*}} fastmath<contract>
// CHECK-NEXT: arith.addf {{.*}} fastmath<contract>
// CHECK-NEXT: arith.divf %{{[a-z0-9]+}}, %{{[a-z0-9]+}} : f32
func.func @f(%a: f32, %b: f32) -> f32 {
  %0 = arith.mulf %a, %b : f32
  %1 = arith.addf %0, %b : f32
  %2 = arith.divf %1, %b : f32
  return %2 : f32
}
