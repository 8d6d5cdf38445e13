// out[H, W] = x * gain, from one 2-D texture to another.
#version 450 core

#define PRECISION ${PRECISION}

${layout_declare_tensor(B, "w", "t_out", DTYPE, "texture2d")}
${layout_declare_tensor(B, "r", "t_x", DTYPE, "texture2d")}

${layout_declare_ubo(B, "ivec3", "out_limits")}

layout(push_constant) uniform restrict Block {
  int gain;
};

layout(local_size_x_id = 0, local_size_y_id = 1, local_size_z_id = 2) in;

void main() {
  const ivec2 at = ivec2(gl_GlobalInvocationID.xy);
  if (all(lessThan(at, out_limits.xy))) imageStore(t_out, at, texelFetch(t_x, at, 0) * gain);
}
