// BLUE to SKY_BLUE are from the Okabe-Ito palette, which is safe for color vision deficiency.

export const BLUE = "#0072b2";
export const ORANGE = "#e69f00";
export const GREEN = "#009e73";
export const RED = "#d55e00";
export const SKY_BLUE = "#56b4e9";
export const DARK_GRAY = "#1c2530";
