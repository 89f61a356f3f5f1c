//! A minimal assembler for classic BPF programs with forward jumps to labels.

use socket2::SockFilter;

/// A position in a program.
#[derive(Clone, Copy)]
pub struct Label(usize);

#[derive(Default)]
pub struct Assembler {
    instructions: Vec<Instruction>,
    /// The instruction index of each label, once it is bound.
    positions: Vec<Option<usize>>,
}

enum Instruction {
    Complete(SockFilter),
    Jump(Label),
}

impl Assembler {
    pub fn create_label(&mut self) -> Label {
        self.positions.push(None);
        Label(self.positions.len() - 1)
    }

    /// Makes `label` refer to the next instruction.
    pub fn bind_label(&mut self, label: Label) {
        self.positions[label.0] = Some(self.instructions.len());
    }

    /// Appends an instruction that is not a jump.
    pub fn emit(&mut self, opcode: u32, operand: u32) {
        self.push(opcode, 0, 0, operand);
    }

    pub fn jump(&mut self, target: Label) {
        self.instructions.push(Instruction::Jump(target));
    }

    /// Jumps if `comparison`, such as `BPF_JEQ`, holds for the accumulator and `value`. It uses
    /// two instructions, because a conditional jump reaches only 255 instructions.
    pub fn jump_if(&mut self, comparison: u32, value: u32, target: Label) {
        self.push(libc::BPF_JMP | comparison, 0, 1, value);
        self.jump(target);
    }

    /// The negation of [`Self::jump_if`].
    pub fn jump_unless(&mut self, comparison: u32, value: u32, target: Label) {
        self.push(libc::BPF_JMP | comparison, 1, 0, value);
        self.jump(target);
    }

    /// Resolves the jumps. Every label that is used must be bound after its last use.
    pub fn finish(self) -> Vec<SockFilter> {
        let resolve = |(index, instruction)| match instruction {
            Instruction::Complete(instruction) => instruction,
            Instruction::Jump(Label(label)) => {
                let position: usize = self.positions[label].expect("the label is bound");
                let distance: usize = position - index - 1;
                SockFilter::new((libc::BPF_JMP | libc::BPF_JA) as u16, 0, 0, distance as u32)
            }
        };
        self.instructions
            .into_iter()
            .enumerate()
            .map(resolve)
            .collect()
    }

    fn push(&mut self, opcode: u32, if_true: u8, if_false: u8, operand: u32) {
        let instruction = SockFilter::new(opcode as u16, if_true, if_false, operand);
        self.instructions.push(Instruction::Complete(instruction));
    }
}
