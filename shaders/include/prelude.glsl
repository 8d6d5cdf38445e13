// Functions that any shader may call. Each is added to the shaders that mention it. A definition
// starts in the first column, and comes after those that it calls. An activation's `vec4` form
// stays on one line, and gives way to a shader's own.

// Indices are never negative, and unsigned division is the cheaper one.
int divide(int a, int b) { return int(uint(a) / uint(b)); }

int floor_divide(int a, int b) {
  int quotient = a / b;
  return quotient - int(quotient * b != a && (a < 0) != (b < 0));
}

// The nearest half, ties to even. Drivers may drop a conversion there and back, so this adds and
// takes away a number so large that only a half's bits of x survive.
vec4 round_half(vec4 x) {
  uvec4 bits = floatBitsToUint(x);
  vec4 large = uintBitsToFloat(max(bits & 0x7f800000u, 0x38800000u) + 0x06c00000u);
  precise vec4 rounded = (x + large) - large;
  rounded = mix(rounded, vec4(INFINITY), greaterThanEqual(abs(x), vec4(65520.0)));
  return uintBitsToFloat(floatBitsToUint(rounded) | bits & 0x80000000u);
}
float round_half(float x) { return round_half(vec4(x)).x; }

// The nearest bfloat16, ties to even. A NaN keeps only its sign, as rounding could carry out of it.
vec4 round_bfloat(vec4 x) {
  uvec4 bits = floatBitsToUint(x);
  uvec4 rounded = bits + 0x7fffu + (bits >> 16 & 1u) & 0xffff0000u;
  uvec4 quiet = bits & 0x80000000u | 0x7fc00000u;
  return uintBitsToFloat(mix(rounded, quiet, greaterThan(bits & 0x7fffffffu, uvec4(0x7f800000u))));
}
float round_bfloat(float x) { return round_bfloat(vec4(x)).x; }

float sigmoid(float x) { return 1.0 / (1.0 + exp(-x)); }
vec4 sigmoid(vec4 x) { return 1.0 / (1.0 + exp(-x)); }

float sum4(vec4 x) { return (x.x + x.y) + (x.z + x.w); }

float max4(vec4 x) { return max(max(x.x, x.y), max(x.z, x.w)); }

// Keeps the loads above it together. To save registers, a compiler may otherwise move each down to
// its use, and wait for them one after another. No shared memory is involved, so it costs nothing.
#define load_fence() memoryBarrierShared()

float dot8(mat2x4 a, mat2x4 b) { return dot(a[0], b[0]) + dot(a[1], b[1]); }

// sums + m * v, in the order that makes each product one fused multiply-add.
vec4 multiply_add(mat4 m, vec4 v, vec4 sums) { return sums + m[0] * v.x + m[1] * v.y + m[2] * v.z + m[3] * v.w; }

// Four halves from two 32-bit words.
vec4 unpack_halves(uvec2 words) { return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y)); }

// Eight halves in 16 bytes, and back.
uvec4 pack_eight(mat2x4 m) {
  return uvec4(packHalf2x16(m[0].xy), packHalf2x16(m[0].zw), packHalf2x16(m[1].xy), packHalf2x16(m[1].zw));
}

mat2x4 unpack_eight(uvec4 words) { return mat2x4(unpack_halves(words.xy), unpack_halves(words.zw)); }

// GLSL's built-ins leave NaN, poles and arguments outside their domain undefined, and most promise
// a small absolute error near the origin only. From here on, functions give PyTorch's values.
bool sign_bit(float x) { return floatBitsToInt(x) < 0; }

float copy_sign(float x, float like) {
  return uintBitsToFloat(floatBitsToUint(x) & 0x7fffffffu | floatBitsToUint(like) & 0x80000000u);
}

bool is_finite(float x) { return abs(x) < INFINITY; }

float nan_max(float a, float b) { return a > b || isnan(a) ? a : b; }

float nan_min(float a, float b) { return a < b || isnan(a) ? a : b; }

// A product that is rounded by itself, as PyTorch's is, and never fused with the sum that follows.
float precise_multiply(float a, float b) {
  precise float product = a * b;
  return product;
}

// The built-in division may miss by two bits, and floor(6 / 3) must be 2. The remainder that corrects
// it is exact, because it is taken in products of 12-bit halves.
float precise_divide(float a, float b) {
  float q = a / b;
  vec2 high = uintBitsToFloat(floatBitsToUint(vec2(q, b)) & 0xfffff000u);
  precise vec2 low = vec2(q, b) - high;
  precise float rest = a - high.x * high.y - high.x * low.y - low.x * high.y - low.x * low.y;
  return is_finite(rest) && rest != 0.0 && abs(a) > 1e-25 ? q + rest / b : q;
}

// a - trunc(a / b) * b, exactly: long division of the mantissas, eight bits at a time.
float trunc_remainder(float a, float b) {
  if (!is_finite(a) || !(abs(b) > 0.0)) return NAN;
  if (abs(a) < abs(b)) return a;
  uvec2 bits = floatBitsToUint(abs(vec2(a, b))), exponents = max(bits >> 23, 1u);
  uvec2 mantissas = bits - (exponents - 1u << 23);
  uint rest = mantissas.x % mantissas.y;
  for (int left = int(exponents.x - exponents.y); left > 0; left -= 8) {
    rest = (rest << min(left, 8)) % mantissas.y;
  }
  precise float fraction = float(rest) / 8388608.0;
  return copy_sign(fraction * uintBitsToFloat(exponents.y << 23), a);
}

float floor_remainder(float a, float b) {
  float rest = trunc_remainder(a, b);
  return rest != 0.0 && (rest < 0.0) != (b < 0.0) ? rest + b : rest;
}

float floor_quotient(float a, float b) {
  if (b == 0.0) return a * copy_sign(INFINITY, b);
  float rest = trunc_remainder(a, b);
  return roundEven(precise_divide(a - rest, b)) - float(rest != 0.0 && (rest < 0.0) != (b < 0.0));
}

// Macros serve both int and int64_t. GLSL defines neither % of negatives, nor a quotient that
// overflows, nor a shift by the whole width.
#define integer_trunc_quotient(a, b) (b == 0 ? (fault(), b) : b == -1 ? -a : a / b)

#define integer_trunc_remainder(a, b) (a - integer_trunc_quotient(a, b) * b)

#define integer_floor_quotient(a, b) \
  (integer_trunc_quotient(a, b) - int(integer_trunc_remainder(a, b) != 0 && (a < 0) != (b < 0)))

#define integer_floor_remainder(a, b) (a - integer_floor_quotient(a, b) * b)

#define shift_left(a, b, bits) (b < 0 || b >= bits ? a - a : a << (b & bits - 1))

#define shift_right(a, b, bits) (a >> (b < 0 || b >= bits ? bits - 1 : int(b)))

int int_power(int base, int exponent) {
  if (exponent < 0) return base == 1 ? 1 : base == -1 ? 1 - 2 * (exponent & 1) : 0;
  int power = 1;
  for (; exponent != 0; exponent >>= 1, base *= base) power *= (exponent & 1) != 0 ? base : 1;
  return power;
}

int64_t long_power(int64_t base, int64_t exponent) {
  if (exponent < 0) return base == 1 ? 1 : base == -1 ? 1 - 2 * (exponent & 1) : 0;
  int64_t power = 1;
  for (; exponent != 0; exponent >>= 1, base *= base) power *= (exponent & 1) != 0 ? base : 1;
  return power;
}

float precise_sqrt(float x) { return x < 0.0 ? NAN : x == INFINITY ? x : sqrt(x); }

float precise_rsqrt(float x) {
  return x < 0.0 ? NAN : x == 0.0 ? copy_sign(INFINITY, x) : x == INFINITY ? 0.0 : inversesqrt(x);
}

float hypotenuse(float a, float b) {
  if (isinf(a) || isinf(b)) return INFINITY;
  float large = nan_max(abs(a), abs(b)), ratio = min(abs(a), abs(b)) / large;
  return large == 0.0 ? 0.0 : large * sqrt(1.0 + ratio * ratio);
}

// log(1 + x) for x in [-0.3, 0.42], as 2 atanh(x / (2 + x)).
float log1p_series(float x) {
  float twice = x / (1.0 + 0.5 * x), z = 0.25 * twice * twice;
  return twice * (1.0 + z * (1.0 / 3 + z * (1.0 / 5 + z * (1.0 / 7 + z * (1.0 / 9)))));
}

float precise_log2(float x) {
  int bits = floatBitsToInt(x), exponent = 0;
  if (bits << 1 == 0) return -INFINITY;
  if (bits < 0 || bits >= 0x7f800000) return bits < 0 ? NAN : x;
  if (bits < 0x800000) bits = floatBitsToInt(float(bits)), exponent = -149;
  int shift = bits - 0x3f3504f3 >> 23;  // leaves a mantissa between sqrt(1/2) and sqrt(2)
  float mantissa = intBitsToFloat(bits - (shift << 23));
  return float(exponent + shift) + 1.44269504 * log1p_series(mantissa - 1.0);
}

float precise_log(float x) { return 0.693147181 * precise_log2(x); }

float log1p(float x) { return abs(x) < 0.29 ? log1p_series(x) : precise_log(1.0 + x); }
vec4 log1p(vec4 x) { return vec4(log1p(x.x), log1p(x.y), log1p(x.z), log1p(x.w)); }

float expm1(float x) {
  float tail = 1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x * (1.0 / 5040)));
  return abs(x) < 0.35 ? x * (1.0 + x * (0.5 + x * (1.0 / 6 + x * tail))) : exp(x) - 1.0;
}
vec4 expm1(vec4 x) { return vec4(expm1(x.x), expm1(x.y), expm1(x.z), expm1(x.w)); }

float precise_pow(float x, float y) {
  bool whole = y == trunc(y);
  if (whole && abs(y) <= 32.0) {  // by squaring, so that 3 ** 2 is 9
    float power = 1.0;
    for (int n = int(abs(y)); n != 0; n >>= 1, x *= x) power *= (n & 1) != 0 ? x : 1.0;
    return y < 0.0 ? 1.0 / power : power;
  }
  if (x < 0.0 && !whole && !isinf(x)) return NAN;
  float size = x == 1.0 || (x == -1.0 && whole) ? 1.0 : exp2(y * precise_log2(abs(x)));
  return whole && 0.5 * y != trunc(0.5 * y) ? copy_sign(size, x) : size;
}

float precise_tanh(float x) {
  float grown = expm1(2.0 * nan_min(abs(x), 10.0));
  return copy_sign(abs(x) >= 10.0 ? 1.0 : grown / (grown + 2.0), x);
}

float precise_cosh(float x) {
  float root = exp(0.5 * abs(x));  // exp(x) overflows a little before cosh(x) does
  precise float larger = 0.5 * root * root;
  return larger + 0.25 / larger;
}

float precise_sinh(float x) { return precise_tanh(x) * precise_cosh(x); }

float precise_asinh(float x) {
  float a = abs(x), small = log1p(a + a * a / (1.0 + sqrt(1.0 + a * a)));
  return copy_sign(a > 1e9 ? precise_log(a) + 0.693147181 : small, x);
}

float precise_acosh(float x) {
  precise float t = x - 1.0;
  return x < 1.0 ? NAN : x > 1e9 ? precise_log(x) + 0.693147181 : log1p(t + sqrt(t * (t + 2.0)));
}

float precise_atanh(float x) {
  return abs(x) > 1.0 ? NAN : copy_sign(0.5 * log1p(2.0 * abs(x) / (1.0 - abs(x))), x);
}

// The sine and the cosine. |x| is reduced to an eighth of a turn by multiplying its mantissa, as an
// integer, with the 96 bits of 2 / pi that matter at its exponent (Payne and Hanek's method).
vec2 sin_cos(float x) {
  if (!is_finite(x)) return vec2(NAN);
  float r = abs(x);
  uint quadrant = 0u;
  if (r > 0.785398163) {
    const uint digits[8] = {0u,          0xa2f9836eu, 0x4e441529u, 0xfc2757d1u,
                            0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu};
    uint bits = floatBitsToUint(r), start = (bits >> 23) - 120u, at = start >> 5, skip = start & 31u;
    uvec4 words = uvec4(digits[at], digits[at + 1u], digits[at + 2u], digits[at + 3u]);
    uvec3 window = words.xyz << skip | words.yzw >> 1 >> 31u - skip, high, low;
    umulExtended(window, uvec3(bits & 0x7fffffu | 0x800000u), high, low);
    uint carry, fine = uaddCarry(low.y, high.z, carry), coarse = low.x + high.y + carry;
    quadrant = coarse + 0x20000000u >> 30;
    r = (float(int(coarse - (quadrant << 30))) + float(fine) / 4294967296.0) * 1.46291808e-9;
  }
  float z = r * r;
  float s = r + r * z * (-1.0 / 6 + z * (1.0 / 120 + z * (-1.0 / 5040 + z * (1.0 / 362880))));
  float c = 1.0 + z * (-0.5 + z * (1.0 / 24 + z * (-1.0 / 720 + z * (1.0 / 40320))));
  vec2 both = ((quadrant & 1u) == 0u ? vec2(s, c) : vec2(c, -s)) * (quadrant < 2u ? 1.0 : -1.0);
  return vec2(sign_bit(x) ? -both.x : both.x, both.y);
}

float precise_tan(float x) {
  vec2 both = sin_cos(x);
  return both.x / both.y;
}

float precise_atan(float y, float x) {
  if (isnan(x) || isnan(y)) return NAN;
  float a = abs(y), b = abs(x), t = a == b ? float(a != 0.0) : min(a, b) / max(a, b), angle = 0.0;
  if (t > 0.414213562) t = (t - 1.0) / (t + 1.0), angle = 0.785398163;
  float series = 0.0;
  for (int n = 15; n > 0; n -= 2) series = 1.0 / float(n) - t * t * series;
  angle += t * series;
  if (a > b) angle = 1.570796327 - angle;
  return copy_sign(sign_bit(x) ? 3.141592654 - angle : angle, y);
}

// sqrt(1 - x * x), without the cancellation near 1.
float other_leg(float x) { return precise_sqrt((1.0 - x) * (1.0 + x)); }

// The polynomial interpolates erfc(x) exp(x * x) / t at Chebyshev's nodes, for x in [0, 10.5].
float erfc(float x) {
  float t = 2.0 / (2.0 + abs(x));
  float p = -0.0337807133 + t * (0.288694131 + t * (-0.496626929 + t * (0.289165503 + t * -0.0600128052)));
  p = 0.28208154 + t * (0.282467166 + t * (0.242395722 + t * (0.205616343 + t * p)));
  float tail = t * p * exp(-x * x);
  return x < 0.0 ? 2.0 - tail : tail;
}

float erf(float x) {
  float z = x * x;
  float series = 1.0 + z * (-1.0 / 3 + z * (0.1 + z * (-1.0 / 42 + z * (1.0 / 216 - z / 1320))));
  return abs(x) < 0.5 ? 1.128379167 * x * series : copy_sign(1.0 - erfc(abs(x)), x);
}
vec4 erf(vec4 x) { return vec4(erf(x.x), erf(x.y), erf(x.z), erf(x.w)); }

float gelu(float x) { return 0.5 * x * erfc(-0.707106781 * x); }
vec4 gelu(vec4 x) { return vec4(gelu(x.x), gelu(x.y), gelu(x.z), gelu(x.w)); }

// 1 + tanh(u) is 2 sigmoid(2 u), which does not cancel for negative u.
float gelu_tanh(float x) { return x * sigmoid(1.595769122 * (x + 0.044715 * x * x * x)); }
vec4 gelu_tanh(vec4 x) { return x * sigmoid(1.595769122 * (x + 0.044715 * x * x * x)); }

float log_add_exp(float a, float b) {
  return a == b ? a + 0.693147181 : nan_max(a, b) + log1p(exp(-abs(a - b)));
}

float hard_sigmoid(float x) { return x >= 3.0 ? 1.0 : nan_max(x + 3.0, 0.0) / 6.0; }

float elu(float x, float alpha, float rate) { return x > 0.0 ? x : alpha * expm1(x * rate); }

float lerp(float from, float to, float weight) {
  return abs(weight) < 0.5 ? from + weight * (to - from) : to - (to - from) * (1.0 - weight);
}
