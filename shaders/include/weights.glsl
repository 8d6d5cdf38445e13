{% if scales %}
// A word holds eight 4-bit weights, lowest first, each offset by 8. Putting one in the low bits of
// the float 2^23 converts it without the GPU's slow integer-to-float unit.
vec4 unpack_nibbles(uint word) {
  return uintBitsToFloat(uvec4(word) >> uvec4(0, 4, 8, 12) & 15u | 0x4b000000u) - 8388616.0;
}

vec4 weight4(int batch, int n, int k) {
  uint word = uint(w_load(batch, n, k >> 3));
  return unpack_nibbles(word >> 4 * (k & 4)) * scales_load(n, divide(k, GROUP_SIZE));
}
{% else %}
vec4 weight4(int batch, int n, int k) { return w_load4(batch, n, k); }
{% endif %}
