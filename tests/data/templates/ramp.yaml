ramp:
  parameter_names_with_default_values:
    DTYPE: float
    STORAGE: buffer
    OPERATOR: "+"
  generate_variant_forall:
    STORAGE:
      - VALUE: texture3d
      - VALUE: buffer
    DTYPE:
      - VALUE: half
      - VALUE: float
  shader_variants:
    - NAME: add_ramp
    - NAME: subtract_ramp
      OPERATOR: "-"
