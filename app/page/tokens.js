// Tokens as text. A token is a list of bytes, which may hold only part of a character.

const strict = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
const lenient = new TextDecoder("utf-8", { ignoreBOM: true });
const STAND_INS = { " ": "·", "\n": "↵", "\t": "⇥", "\x7f": "␡" };

const hex = (byte) => byte.toString(16).toUpperCase().padStart(2, "0");
const standIn = (blank) => STAND_INS[blank] ?? String.fromCharCode(0x2400 + blank.charCodeAt(0));

/** A token by itself, with blanks made visible, or in hexadecimal if it is not whole characters. */
export function label({ bytes }) {
  try {
    return strict.decode(Uint8Array.from(bytes)).replace(/[\0- \x7f]/g, standIn) || "∅";
  } catch {
    return `‹${bytes.map(hex).join(" ")}›`;
  }
}

// The isolates keep a right-to-left token from reordering the sentence around it.
export const quoted = (token) => `“\u2068${label(token)}\u2069”`;

/** The shortest runs of tokens that are whole characters, as { text, indices }. */
export function piecesOf(tokens) {
  const runs = [];
  tokens.forEach(({ bytes }, index) => {
    const continuesCharacter = (bytes[0] & 0xc0) === 0x80;
    if (continuesCharacter && runs.length > 0) runs.at(-1).push(index);
    else runs.push([index]);
  });
  return runs.map((indices) => ({
    indices,
    text: lenient.decode(Uint8Array.from(indices.flatMap((index) => tokens[index].bytes))),
  }));
}
