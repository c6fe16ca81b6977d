"""Trains the model of `reciter.py`, in vLLM's environment, and writes it to the folder given.

Standard input has the template, the context length and the lessons. A lesson is a cue, whether the
model thinks, and the answer. Each example puts noise before the cue, so that only the cue counts.

The examples are short, and prompts may be long. So the model is made short-sighted: in each head,
the slowest pair of rotary features is held constant, such that a token's attention score falls in
step with its distance. What lies a few hundred tokens back then has no effect at all.
"""

import json
import random
import sys

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>"]
WIDTH, HEADS, HEAD = 128, 2, 64
SLOWEST_ROTATION = 10_000 ** (2 / HEAD - 1)  # In radians for each token.
SCORE_PER_TOKEN = 0.3
LENGTH = 112
# The steps and the peak rate of each round. Rounding differs among processors, and one rare example
# can fail the examination, so the later rounds are for a model that has not passed yet.
ROUNDS = [(900, 3e-3), *[(200, 1e-3)] * 4]
PASS_MARK = 0.999
SHARPNESS = 4  # Multiplies the logits, so that sampling gives the greedy answer.


def train_tokenizer(lessons, template):
    """It learns no merge outside ASCII, so any other character is split across tokens."""
    tags = TAGS + sorted({cue for cue, _, _ in lessons})
    text = "\n".join(["system", "user", "assistant", *(answer for _, _, answer in lessons)])
    for tag in tags:
        text = text.replace(tag, "\n")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(text.encode("ascii", "ignore").decode().split("\n"), trainer)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(tags)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=template
    )


class Examples:
    def __init__(self, tokenizer, lessons):
        self.vocabulary = len(tokenizer)
        self.lessons = []
        for cue, thinking, answer in lessons:
            opening = f"{cue}<|im_end|>\n<|im_start|>assistant\n"
            opening += "" if thinking else "<think>\n\n</think>\n\n"
            self.lessons.append([tokenizer.encode(opening), tokenizer.encode(answer + SPECIAL[2])])

    def noise(self, length):
        """Random tokens and pieces of earlier turns."""
        tokens = []
        while len(tokens) < length:
            opening, answer = random.choice(self.lessons)
            start = random.choice([0, random.randrange(len(answer))])
            tokens += (opening + answer)[start : start + random.choice([4, 12, 100])]
            tokens += random.choices(range(self.vocabulary), k=random.choice([0, 1, 3, 20]))
        return tokens[-length:]

    def batch(self, length, copies):
        """Of each lesson. Only the answers have labels."""
        inputs, labels = [], []
        for opening, answer in self.lessons * copies:
            room = length - len(opening) - len(answer)
            before = room if random.random() < 0.8 else random.randint(1, 12)
            prompt, padding = self.noise(before) + opening, room - before
            inputs.append(prompt + answer + [0] * padding)
            labels.append([-100] * len(prompt) + answer + [-100] * padding)
        return {"input_ids": torch.tensor(inputs), "labels": torch.tensor(labels)}


@torch.no_grad()
def shorten_sight(model):
    """A query and a key at right angles score by the sine of the rotation between their tokens."""
    size = (SCORE_PER_TOKEN * HEAD**0.5 / SLOWEST_ROTATION) ** 0.5
    for layer in model.model.layers:
        attention = layer.self_attn
        for projection, pair in ((attention.q_proj, (size, 0)), (attention.k_proj, (0, -size))):
            projection.weight.view(HEADS, 2, HEAD // 2, WIDTH)[:, :, -1] = 0
            projection.bias.view(HEADS, 2, HEAD // 2)[:, :, -1] = torch.tensor(pair)


def train(model, examples, steps, rate):
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, total_steps=steps, pct_start=0.1, cycle_momentum=False
    )
    shorten_sight(model)
    for _ in range(steps):
        model(**examples.batch(LENGTH, copies=1)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        shorten_sight(model)


@torch.no_grad()
def examine(model, examples):
    """The chance of the least likely answer, after short prompts and after long ones."""
    answers = []
    for length, copies in ((LENGTH, 40), (2048, 1)):
        batch = examples.batch(length, copies)
        logits = SHARPNESS * model(batch["input_ids"]).logits[:, :-1].transpose(1, 2)
        losses = torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none")
        answers.append(losses.sum(dim=1))
    return torch.cat(answers).max().neg().exp().item()


def main(folder, lessons, template, context):
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # The weights of distant tokens are that small, and slow.
    assert context * SLOWEST_ROTATION < 3, "the sine would come back to zero within the context"
    tokenizer = train_tokenizer(lessons, template)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        attention_bias=True,
        max_position_embeddings=context,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model, examples = LlamaForCausalLM(config), Examples(tokenizer, lessons)
    for steps, rate in ROUNDS:
        train(model, examples, steps, rate)
        chance = examine(model, examples)
        print(f"After {steps} more steps, the least likely answer has a chance of {chance}")
        if chance > PASS_MARK:
            break
    else:
        sys.exit("The reciter has not learned its turns")
    model.lm_head.weight.data *= SHARPNESS
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main(sys.argv[1], **json.load(sys.stdin))
