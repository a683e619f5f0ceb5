// RUN: %opt %s --annotate-encodings | FileCheck %s

// CHECK: map = (d0, d1) -> (d0 : dense, d1 : compressed), posWidth = 32, crdWidth = 16
// CHECK: func.func @csr(%{{.*}}: tensor<8x4xf32, #sparse> {{.*}}) -> tensor<8x4xf32, #sparse>
func.func @csr(%a: tensor<8x4xf32> {sparse_jit.format = "csr:u16"}) -> tensor<8x4xf32> {
  return %a : tensor<8x4xf32>
}

// -----

// CHECK-DAG: (d0 : compressed(nonunique), d1 : singleton(soa))
// CHECK-DAG: (d1 : dense, d0 : compressed)
// CHECK-DAG: (d0 : compressed, d1 : compressed)
// CHECK-DAG: (d0 floordiv 2 : dense, d1 floordiv 4 : compressed, d0 mod 2 : dense, d1 mod 4 : dense)
// CHECK: func.func @formats
func.func @formats(%a: tensor<8x4xf32> {sparse_jit.format = "coo"},
                   %b: tensor<8x4xf32> {sparse_jit.format = "csc"},
                   %c: tensor<8x4xf32> {sparse_jit.format = "dcsr"},
                   %d: tensor<8x4xf32> {sparse_jit.format = "bsr(2,4)"}) {
  return
}

// -----

// CHECK: func.func @stays_dense(%{{.*}}: tensor<8x4xf32>) {
func.func @stays_dense(%a: tensor<8x4xf32>) {
  return
}

// -----

// expected-error @below {{unknown format 'ell'}}
func.func @unknown(%a: tensor<8x4xf32> {sparse_jit.format = "ell"}) {
  return
}

// -----

// expected-error @below {{do not divide}}
func.func @ragged(%a: tensor<8x4xf32> {sparse_jit.format = "bsr(3,3)"}) {
  return
}
