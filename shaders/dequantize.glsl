// out[0, n, k] = (the k-th 4 bits of w[0, n] - 8) * scales[n, k / GROUP_SIZE]
//
// out: [1, N, K]; w: [1, N, K / 8] words. Matrix units load halves straight from memory, so 4-bit
// weights are expanded for them first. A thread writes four.
{% include "include/weights.glsl" %}

void main() {
  int texels = (K + 3) / 4;
  int n = divide(GLOBAL.x, texels), k = 4 * (GLOBAL.x - n * texels);
  if (n < N) out_store4(0, n, k, weight4(0, n, k));
}
