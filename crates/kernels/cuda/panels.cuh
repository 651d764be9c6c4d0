// How the FP8 GEMM's operands are stored: as a stack of panels, each `lines` x 128 E4M3 elements with a scale for each
// line. The 128 run along the dimension that is summed over, and what lies past its end is zeros.
#pragma once
#include "numeric.cuh"

constexpr int PANEL = 128;

// Where the sum is over an expert's rows, this is its first panel. Offsets are multiples of 64, so leaving half a panel
// for each earlier expert makes room without a prefix sum.
inline int first_panel(int expert, int offset) { return (offset / 64 + expert) / 2; }
