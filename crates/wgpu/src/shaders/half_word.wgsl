// Writes one half of a word, which no copy can.

fn run(group: u32) {
    word[args.word] = (word[args.word] & ~(0xffffu << args.shift)) | (args.bits << args.shift);
}
