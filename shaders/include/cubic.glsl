// The weights of four neighbours, for a point `t` of the way from the second to the third.
// This is Keys's cubic kernel with a = -0.75, as in PyTorch.
vec4 cubic_weights(float t) {
  const float a = -0.75;
  vec2 near = vec2(t, 1.0 - t), far = near + 1.0;
  near = ((a + 2.0) * near - (a + 3.0)) * near * near + 1.0;
  far = ((a * far - 5.0 * a) * far + 8.0 * a) * far - 4.0 * a;
  return vec4(far.x, near, far.y);
}
