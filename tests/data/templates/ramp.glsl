// out[n, c, h, w] = x[n, c, h, w] OPERATOR (start + w + 10 h + 100 c + 1000 n), in any packing.
// A thread takes one texel of a texture, or one element of a buffer.
#version 450 core

${define_required_extensions(STORAGE, DTYPE)}

#define PRECISION ${PRECISION}

layout(std430) buffer;

#include "metadata.glslh"

${layout_declare_tensor(B, "w", "t_out", DTYPE, STORAGE)}
${layout_declare_tensor(B, "r", "t_in", DTYPE, STORAGE)}

$if STORAGE == "buffer":
  ${layout_declare_ubo(B, "BufferMetadata", "meta")}
$else:
  ${layout_declare_ubo(B, "TextureMetadata", "meta")}

layout(push_constant) uniform restrict Block {
  ivec4 sizes;
  int start;
};

layout(local_size_x_id = 0, local_size_y_id = 1, local_size_z_id = 2) in;

${layout_declare_spec_const(C, "int", "in_layout", "0")}

float ramp(const float value, const ivec4 index) {
  return value ${OPERATOR} (start + dot(vec4(index), vec4(1, 10, 100, 1000)));
}

void main() {
  const ivec3 id = ivec3(gl_GlobalInvocationID);
  const int packed_dim = in_layout >> 16 & 15;
  $if STORAGE == "buffer":
    const ivec4 index = ivec4(id.xy, id.z % sizes.z, id.z / sizes.z);
    const bool agrees = meta.dim_order[0].x == packed_dim && ivec4(meta.sizes[0]) == sizes;
    if (agrees && all(lessThan(index, sizes))) {
      const int at = offset_of(meta, index);
      t_out[at] = ${buffer_scalar_type(DTYPE)}(ramp(float(t_in[at]), index));
    }
  $else:
    if (meta.packed_dim == packed_dim && all(lessThan(id, meta.limits))) {
      const int depth = meta.limits.z / meta.sizes.w;
      ivec4 index = ivec4(id.xy, id.z % depth, id.z / depth);
      index[packed_dim] *= 4;
      vec4 texel = texelFetch(t_in, id, 0);
      for (int lane = 0; lane < 4; lane++, index[packed_dim]++) {
        texel[lane] = ramp(texel[lane], index);
      }
      imageStore(t_out, id, texel);
    }
}
