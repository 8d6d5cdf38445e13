// out[0, n, k] = (the k-th 4 bits of w[0, n] - 8) * scales[n, k / GROUP_SIZE]
//
// out: [1, N, K], with rows of whole 16-byte words; w: [1, N, K / 8] words. Matrix units load halves
// straight from memory, so 4-bit weights are expanded for them first. A thread expands one word.
{% set eight_weights = true %}
{% include "include/weights.glsl" %}

void main() {
  int words = (K + 7) / 8, n = divide(GLOBAL.x, words);
  if (n < N) out_words[GLOBAL.x] = as_halves(fetch_weights(0, n, 8 * (GLOBAL.x - n * words)));
}
