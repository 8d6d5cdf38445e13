// out[row, column] = table[index[row], column]
//
// out: [ROWS, WIDTH]; table: [TABLE_ROWS, WIDTH]; index: [ROWS]. A thread moves four columns.
void main() {
  int texels = (WIDTH + 3) / 4;
  int row = divide(GLOBAL.x, texels), column = 4 * (GLOBAL.x - row * texels);
  if (row >= ROWS) return;
  {{ index.type }} entry = index_load(row);
  bool inside = entry >= 0 && entry < TABLE_ROWS;
  if (!inside) fault();
  out_store4(row, column, inside ? table_load4(int(entry), column) : {{ out.type4 }}(0));
}
