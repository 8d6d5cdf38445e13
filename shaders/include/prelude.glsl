// Functions that any shader may call. Each paragraph defines one name, and is added to the shaders
// that mention it. A function comes after those that it calls.

// Indices are never negative, and unsigned division is the cheaper one.
int divide(int a, int b) { return int(uint(a) / uint(b)); }

int floor_divide(int a, int b) {
  int quotient = a / b;
  return quotient - int(quotient * b != a && (a < 0) != (b < 0));
}

// The nearest half, ties to even. Drivers may drop a conversion there and back, so this uses bits.
float round_half(float x) {
  uint bits = floatBitsToUint(x), magnitude = bits & 0x7fffffffu;
  if (magnitude < 0x38800000u) return roundEven(x * 16777216.0) / 16777216.0;
  if (magnitude > 0x7f800000u) return x;
  if (magnitude >= 0x477ff000u) return uintBitsToFloat(bits & 0x80000000u | 0x7f800000u);
  return uintBitsToFloat(bits + 0xfffu + (bits >> 13 & 1u) & 0xffffe000u);
}
vec4 round_half(vec4 x) {
  return vec4(round_half(x.x), round_half(x.y), round_half(x.z), round_half(x.w));
}

float sigmoid(float x) { return 1.0 / (1.0 + exp(-x)); }

float sum4(vec4 x) { return (x.x + x.y) + (x.z + x.w); }

float max4(vec4 x) { return max(max(x.x, x.y), max(x.z, x.w)); }

// Four halves from two 32-bit words.
vec4 unpack_halves(uvec2 words) { return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y)); }
