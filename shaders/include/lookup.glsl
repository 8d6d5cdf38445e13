{# Sets at0, at1, ...: where in x the selected element `position` lies. Runs `escape` if outside. #}
{% for place in places %}
{% set axis, length = loop.index0, x.shape[loop.index0] %}
{% if place is none %}
{% set index = bindings | selectattr("name", "eq", "index" ~ axis) | first %}
  {{ index.type }} given{{ axis }} = {{ index.name }}_load({{ position }});
{% if wraps %}
  if (given{{ axis }} < 0) given{{ axis }} += {{ length }};
{% endif %}
  if (given{{ axis }} < 0 || given{{ axis }} >= {{ length }}) { fault(); {{ escape }} }
  int at{{ axis }} = int(given{{ axis }});
{% else %}
  int at{{ axis }} = {{ place }};
{% endif %}
{% endfor %}
