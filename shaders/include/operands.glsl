// What a product's kernel multiplies. `input4` and `weight4` give four Numbers along K.
{% if INT8_LENGTH is defined %}
// With int8 operands a Number is a word of four bytes, K counts words, and sums are exact.
#define Number int
#define Number4 ivec4

{% if device.integer_dot_product %}
// OpSDot on packed bytes, spelled so that no recent GLSL extension is needed.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int packed_dot(int a, int b, spirv_literal int format);

int dot_bytes(int a, int b) { return packed_dot(a, b, 0); }
{% else %}
int dot_bytes(int a, int b) {
  ivec4 products = (ivec4(a) << ivec4(24, 16, 8, 0) >> 24) * (ivec4(b) << ivec4(24, 16, 8, 0) >> 24);
  return products.x + products.y + products.z + products.w;
}
{% endif %}

int dot4(ivec4 a, ivec4 b) {
  return dot_bytes(a.x, b.x) + dot_bytes(a.y, b.y) + dot_bytes(a.z, b.z) + dot_bytes(a.w, b.w);
}

ivec4 times(ivec4 a, int b) {
  return ivec4(dot_bytes(a.x, b), dot_bytes(a.y, b), dot_bytes(a.z, b), dot_bytes(a.w, b));
}
{% for name, function in [("x", "input4"), ("w", "weight4")] %}

ivec4 {{ function }}(int batch, int row, int k) {
{% if name in in_words %}
  return ivec4({{ name }}_words[{{ name }}_offset(batch, row, 4 * k) >> 4]);
{% else %}
  ivec4 words = ivec4(0);
  {{ gpu_unroll }} for (int i = 0; i < 4; i++) {
    if (4 * (k + i) >= INT8_LENGTH) break;
    ivec4 bytes = ({{ name }}_load4(batch, row, 4 * (k + i)) & 255) << ivec4(0, 8, 16, 24);
    words[i] = bytes.x | bytes.y | bytes.z | bytes.w;
  }
  return words;
{% endif %}
}
{% endfor %}
{% else %}
{% include "include/floats.glsl" %}
{% include "include/weights.glsl" %}

vec4 input4(int batch, int m, int k) { return x_load4(batch, m, k); }
{% endif %}
