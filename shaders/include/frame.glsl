{# The frame around every shader's body. #}
{% if device.keeps_nan %}
// SignedZeroInfNanPreserve: the driver may not assume that floats are finite.
spirv_execution_mode(capabilities = [4466], 4461, 32);
{% endif %}
layout(local_size_x = {{ threads[0] }}, local_size_y = {{ threads[1] }}, local_size_z = {{ threads[2] }}) in;
{% if sliced %}

// Long work is launched in parts. NVIDIA's driver 580 ignores the base of vkCmdDispatchBase here.
layout(push_constant) uniform Tag { uvec3 first_group; int this_dispatch; };
#define gl_WorkGroupID (gl_WorkGroupID + first_group)
#define gl_GlobalInvocationID (gl_WorkGroupID * gl_WorkGroupSize + gl_LocalInvocationID)
{% endif %}

#define INFINITY uintBitsToFloat(0x7f800000u)
#define NAN uintBitsToFloat(0x7fc00000u)
{% if uses_subgroups and not pinned and device.subgroup_sizes %}
#define SUBGROUP_SIZE int(gl_SubgroupSize)
{% else %}
#define SUBGROUP_SIZE {{ device.subgroup_size }}
{% endif %}
#define THREADS {{ THREADS }}
{% if uses_subgroups and THREADS % (device.subgroup_size if pinned else device.subgroup_range[1]) == 0 %}
#define THREAD int(gl_SubgroupID * SUBGROUP_SIZE + gl_SubgroupInvocationID)
{% else %}
#define THREAD int(gl_LocalInvocationIndex)
{% endif %}
{% if flattened %}
ivec3 GROUP;
{% else %}
#define GROUP ivec3(gl_WorkGroupID)
{% endif %}
#define GLOBAL (GROUP * ivec3(gl_WorkGroupSize) + ivec3(gl_LocalInvocationID))
{% for name, value in defines.items() %}
#define {{ name }} {{ value }}
{% endfor %}
{% if slots %}

layout(binding = {{ first_free_binding }}) uniform Sizes {
{% for name, slot in slots.items() %}
  layout(offset = {{ 4 * slot }}) int {{ name }};
{% endfor %}
};
{% endif %}
{% if can_fault %}

layout(binding = {{ first_free_binding + (1 if slots else 0) }}) buffer Faults {
  int faulty_dispatch;
{% if printf %}
  uint printed_lines;
  uint printed[];
{% endif %}
};
{% if not sliced %}
layout(push_constant) uniform Tag { int this_dispatch; };
{% endif %}
void fault() { faulty_dispatch = this_dispatch; }
{% endif %}
{% if printf %}

void print_word(int at, uint word) {
  if (at < {{ printf.MAX_LINES * printf.RECORD_WORDS }}) printed[at] = word;
}
// Starts a record, and gives the place of its first argument.
int print_line(int format) {
  int at = int(min(atomicAdd(printed_lines, 1u), {{ printf.MAX_LINES }}u)) * {{ printf.RECORD_WORDS }};
  print_word(at, uint(this_dispatch));
  print_word(at + 1, uint(format));
  for (int axis = 0; axis < 3; axis++) print_word(at + 2 + axis, uint(GLOBAL[axis]));
  return at + {{ printf.HEADER_WORDS }};
}
{% endif %}

{{ helpers }}
{{ accessors }}
{% if flattened %}
#define main kernel_main
{% endif %}
{{ body }}
{% if flattened %}
#undef main
// The launch passes the device's grid, so workgroups are numbered and dealt out again.
void main() {
  uvec3 id = gl_WorkGroupID, count = gl_NumWorkGroups;
  int number = int(id.x + count.x * (id.y + count.y * id.z));
  ivec3 groups = ivec3({{ flattened | join(", ") }});
  if (number >= groups.x * groups.y * groups.z) return;
  GROUP = ivec3(number % groups.x, number / groups.x % groups.y, number / (groups.x * groups.y));
  kernel_main();
}
{% endif %}
