// Stores a workgroup's matrix of halves in a texture. Which thread holds which element is the
// driver's secret, and a texel must be written whole, so the matrix passes through shared memory.
// The includer sets `stored_rows` and `stored_columns`, and defines store_texel(row, column, values).
#define TEXEL_PITCH ({{ stored_columns }} / 4 + 2)  // the two spare texels spread rows over the memory banks
#define Texels Matrix(float16_t, {{ stored_rows }}, {{ stored_columns }}, Accumulator)

shared f16vec4 texels[{{ stored_rows }} * TEXEL_PITCH];

void store_texels(Texels results) {
  coopMatStore(results, texels, 0, TEXEL_PITCH, gl_CooperativeMatrixLayoutRowMajor);
  barrier();
  // A texture's neighbours in memory form a patch, so threads go down eight rows, then across.
  const int across = {{ stored_columns }} / 4;
  [[unroll]] for (int pass = 0; pass < {{ stored_rows }} * across; pass += THREADS) {
    int at = pass + THREAD, row = at / (8 * across) * 8 + at % 8, texel = at / 8 % across;
    if (row < {{ stored_rows }}) store_texel(row, 4 * texel, vec4(texels[row * TEXEL_PITCH + texel]));
  }
}
