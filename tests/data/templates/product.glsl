// out[M, N] = x[M, K] @ w[N, K].T, for K and N that are multiples of 4.
// w comes in 4 x 4 blocks: texel (4 * n4 + i, k4) holds w[4 * n4 : 4 * n4 + 4, 4 * k4 + i].
#version 450 core

${define_required_extensions("buffer", DTYPE)}

#define PRECISION ${PRECISION}

layout(std430) buffer;

${layout_declare_tensor(B, "w", "t_out", DTYPE, "buffer", is_scalar_array=False)}
${layout_declare_tensor(B, "r", "t_x", DTYPE, "buffer", is_scalar_array=False)}
${layout_declare_tensor(B, "r", "t_w", DTYPE, WEIGHT_STORAGE, is_scalar_array=False)}

${layout_declare_ubo(B, "ivec4", "x_sizes")}
${layout_declare_ubo(B, "ivec4", "out_sizes")}

layout(local_size_x_id = 0, local_size_y_id = 1, local_size_z_id = 2) in;

void main() {
  const int n4 = int(gl_GlobalInvocationID.x), m = int(gl_GlobalInvocationID.y);
  const int K4 = x_sizes.x / 4, N4 = out_sizes.x / 4;
  if (n4 >= N4 || m >= out_sizes.y) return;
  vec4 total = vec4(0);
  for (int k4 = 0; k4 < K4; k4++) {
    const vec4 four = vec4(t_x[m * K4 + k4]);
    for (int i = 0; i < 4; i++) {
      $if WEIGHT_STORAGE == "buffer":
        total += four[i] * vec4(t_w[(k4 * N4 + n4) * 4 + i]);
      $else:
        total += four[i] * texelFetch(t_w, ivec2(4 * n4 + i, k4), 0);
    }
  }
  t_out[m * N4 + n4] = ${texel_load_type(DTYPE, "buffer")}(total);
}
