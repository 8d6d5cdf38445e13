// out[h * W + w] = ((w + OFFSET) * STRIDE, (h + OFFSET) * STRIDE)
//
// out: [H * W, 2], seen as [H, W, 2]: where each cell of a detector's feature map lies in the
// image.

float element(int h, int w, int axis) { return (float(axis == 0 ? w : h) + OFFSET) * STRIDE; }

{% include "include/each_element.glsl" %}
