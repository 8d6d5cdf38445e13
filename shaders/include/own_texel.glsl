// The row and first column of this thread's texel. Threads go down PATCH_ROWS rows, then across.
ivec2 own_texel() {
  int texels = (OUT_COLUMNS + 3) / 4, patch_index = divide(GLOBAL.x, PATCH_ROWS);
  int band = divide(patch_index, texels);
  return ivec2(band * PATCH_ROWS + GLOBAL.x - patch_index * PATCH_ROWS, 4 * (patch_index - band * texels));
}
