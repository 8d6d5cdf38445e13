// KHR cooperative matrices, each spread over a subgroup: Sums += Left * Right.
{% for axis in "MNK" %}
#define FRAGMENT_{{ axis }} {{ device.cooperative_matrix[loop.index0] }}
{% endfor %}
#define Left coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor
