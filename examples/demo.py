"""Compiles a pretrained sentence encoder, compares it with eager, and prints its plan."""

import torch
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat sat on the mat.",
    "A kitten is resting on a small rug.",
    "Interest rates rose again.",
]


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModel.from_pretrained(MODEL).to(device).eval()
    tokens = AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="pt")
    ids, mask = tokens["input_ids"].to(device), tokens["attention_mask"].to(device)

    def embed(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = model(input_ids=ids, attention_mask=mask).last_hidden_state
        mean = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return torch.nn.functional.normalize(mean, dim=-1)

    # torch.compile finds the backend by its name. Nothing needs to be imported for that.
    compiled = torch.compile(embed, backend="accy")(ids, mask)
    eager = embed(ids, mask)
    torch.testing.assert_close(compiled, eager)

    print(f"{MODEL} on {device}")
    print(f"Largest difference from eager: {(compiled - eager).abs().max():.1e}")
    print(f"Similarity to {SENTENCES[0]!r}:")
    for sentence, similarity in zip(SENTENCES[1:], compiled[1:] @ compiled[0], strict=True):
        print(f"  {similarity:5.2f}  {sentence}")

    from torch_accy import explain

    print(f"\n{explain(embed)(ids, mask)}")


if __name__ == "__main__":
    main()
