{% if scales %}
// A word holds eight 4-bit weights, lowest first, each offset by 8. In the low bits of the half
// 1024, a weight adds itself to it, so one mask converts two without the GPU's slow integer-to-float
// unit. This gives weights 0 and 4, and 16 times weights 1 and 5.
vec4 crossed_nibbles(uint word) {
  uvec2 bits = word & uvec2(0x000f000fu, 0x00f000f0u) | 0x64006400u;
{% if device.fp16 %}
  return vec4(f16vec4(unpackFloat2x16(bits.x), unpackFloat2x16(bits.y)) - f16vec4(1032.0, 1032.0, 1152.0, 1152.0));
{% else %}
  return unpack_halves(bits) - vec4(1032.0, 1032.0, 1152.0, 1152.0);
{% endif %}
}

// All eight in order, with a scale for each four.
mat2x4 scaled_nibbles(uint word, vec2 scales) {
  vec4 first = crossed_nibbles(word), second = crossed_nibbles(word >> 8), factors = 1.0 / vec4(1, 16, 1, 16);
  return mat2x4(vec4(first.xz, second.xz) * (factors * scales.x), vec4(first.yw, second.yw) * (factors * scales.y));
}

vec4 weight4(int batch, int n, int k) {
  return scaled_nibbles(uint(w_load(batch, n, k >> 3)) >> 4 * (k & 4), vec2(scales_load(n, divide(k, GROUP_SIZE))))[0];
}
{% else %}
vec4 weight4(int batch, int n, int k) { return w_load4(batch, n, k); }
{% endif %}
{% if eight_weights | default(false) %}

// Eight weights for the matrix units. `fetch_weights` only loads, so that nothing waits for memory
// until `as_halves` is called on its result.
{% if scales %}
uvec4 fetch_weights(int batch, int n, int k) {
  int second = GROUP_SIZE % 8 == 0 ? k : min(k + 4, K - 1);
  vec2 both = vec2(scales_load(n, divide(k, GROUP_SIZE)), scales_load(n, divide(second, GROUP_SIZE)));
  return uvec4(floatBitsToUint(both), w_load(batch, n, k >> 3), 0);
}
uvec4 as_halves(uvec4 fetched) { return pack_eight(scaled_nibbles(fetched.z, uintBitsToFloat(fetched.xy))); }
{% else %}
uvec4 fetch_weights(int batch, int n, int k) { return w_load_halves(batch, n, k); }
uvec4 as_halves(uvec4 fetched) { return fetched; }
{% endif %}
{% endif %}
