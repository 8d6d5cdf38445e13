// What the product kernels multiply, where that is floats.
#define Number float
#define Number4 vec4

float dot4(vec4 a, vec4 b) { return dot(a, b); }
vec4 times(vec4 a, float b) { return a * b; }
