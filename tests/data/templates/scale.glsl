// out = x * factor + shift, with a thread for each element of a buffer.
#version 450 core

${define_required_extensions("buffer", DTYPE)}

#define PRECISION ${PRECISION}

layout(std430) buffer;

${layout_declare_tensor(B, "w", "t_out", DTYPE, "buffer")}
${layout_declare_tensor(B, "r", "t_in", DTYPE, "buffer")}

${layout_declare_ubo(B, "int", "count")}

layout(push_constant) uniform restrict Block {
  float factor;
};

layout(local_size_x_id = 0, local_size_y_id = 1, local_size_z_id = 2) in;

${layout_declare_spec_const(C, "int", "shift", "0")}

void main() {
  const int i = int(gl_GlobalInvocationID.x);
  if (i < count) {
    t_out[i] = ${buffer_scalar_type(DTYPE)}(float(t_in[i]) * factor + shift);
  }
}
