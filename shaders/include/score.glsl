#define SHARING (H / KV_HEADS)  // query heads to a KV head
#define LOWEST (-3.4028235e38)  // as a first peak, it keeps -inf - peak from being NaN

// How many keys the rows before `s_end` can see.
int visible_keys(int s_end) { return {{ "L" if POSITION is none else "min(L, POSITION + s_end)" }}; }

// The first key that the rows from `s` on can see.
int first_visible_key(int s) { return {{ "0" if WINDOW is none else "max(POSITION + s + 1 - WINDOW, 0)" }}; }

// Whether each of these rows sees each of these keys, but for a mask.
bool sees_all(int s, int rows, int key, int keys) {
  return key >= first_visible_key(s + rows - 1) && key + keys <= visible_keys(s + 1);
}

// A product q . k, scaled and masked.
float score(int b, int head, int s, int key, float product) {
{% if not mask %}
  if (s >= S || key < first_visible_key(s) || key >= visible_keys(s + 1)) return -INFINITY;
  return product * SCALE;
{% else %}
  // A hidden key still loads from the mask. With no branch among them, all of a thread's loads can start at once.
  bool visible = s < S && key >= first_visible_key(s) && key < visible_keys(s + 1);
  float scaled = product * SCALE;
{% if mask.type == "float" %}
  scaled += mask_load(b, head, min(s, S - 1), min(key, L - 1));
{% else %}
  if (mask_load(b, head, min(s, S - 1), min(key, L - 1)) == 0) visible = false;
{% endif %}
  return visible ? scaled : -INFINITY;
{% endif %}
}
