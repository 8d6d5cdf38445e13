// A row-major matrix in a buffer. Past its edge, a Clamped one reads zeros and drops writes.
#define Clamped tensorLayoutNV<2, gl_CooperativeMatrixClampModeConstantNV>
#define Unclamped tensorLayoutNV<2>
#define DESCRIBE(blank, rows, columns, pitch) setTensorLayoutStrideNV(setTensorLayoutDimensionNV(blank, rows, columns), pitch, 1)
#define CLAMPED(rows, columns, pitch) DESCRIBE(createTensorLayoutNV(2, gl_CooperativeMatrixClampModeConstantNV), rows, columns, pitch)
#define UNCLAMPED(rows, columns, pitch) DESCRIBE(createTensorLayoutNV(2), rows, columns, pitch)
#define TRANSPOSED createTensorViewNV(2, false, 1, 0)
#define Matrix(type, rows, columns, use) coopmat<type, gl_ScopeWorkgroup, rows, columns, gl_MatrixUse##use>

// The driver loads 16 bytes at a time only where it can see that an offset allows it.
uint aligned(int offset) { return uint(offset) & ~7u; }
