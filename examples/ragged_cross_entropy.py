"""Cross-entropy over candidate lists of different lengths, in bfloat16 and without padding."""

import torch

from scatterops import scatter_logsumexp

QUERIES = 200

torch.manual_seed(0)
lengths = (500 * torch.rand(QUERIES) ** 4).long() + 1
query_of = torch.repeat_interleave(lengths)
answers = (lengths * torch.rand(QUERIES)).long()  # a position in each list
scores = torch.randn(len(query_of), dtype=torch.bfloat16, requires_grad=True)

losses = scatter_logsumexp(scores, query_of, dim_size=QUERIES) - scores[lengths.cumsum(0) - lengths + answers]
(gradient,) = torch.autograd.grad(losses.sum(), scores)

exact = scores.detach().double().requires_grad_()
padded = torch.nn.utils.rnn.pad_sequence(exact.split(lengths.tolist()), batch_first=True, padding_value=-torch.inf)
expected = torch.nn.functional.cross_entropy(padded, answers, reduction="none")
expected.sum().backward()

rounding = torch.finfo(torch.bfloat16).eps
assert torch.allclose(losses.double(), expected, rtol=rounding, atol=rounding * scores.abs().max().item())
assert torch.allclose(gradient.double(), exact.grad, rtol=2 * rounding, atol=rounding / 2)
print(f"loss {losses.float().mean():.3f} from {len(scores)} scores; {expected.mean():.3f} from {padded.numel()} padded")
