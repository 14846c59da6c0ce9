"""A deliberately naive second copy of the model, written from the equations: one sequence and one head at a time."""

import math

import torch


def rms(x, weight, eps):
    return x / torch.sqrt((x * x).mean(-1, keepdim=True) + eps) * weight


def rope(x, theta):
    tokens, width = x.shape
    half = width // 2
    angle = torch.tensor(
        [[position / theta ** (2 * pair / width) for pair in range(half)] for position in range(tokens)], dtype=x.dtype
    )
    turned = torch.complex(x[:, :half], x[:, half:]) * torch.polar(torch.ones_like(angle), angle)
    return torch.cat([turned.real, turned.imag], dim=1)


def allowed_pairs(tokens, window, documents):
    return torch.tensor(
        [
            [j <= i and (window is None or i - j < window) and documents[i] == documents[j] for j in range(tokens)]
            for i in range(tokens)
        ]
    )


def mixed(arch, w, context, memory):
    if arch.memory_mix == "lerp":
        return (1 - w("m_mix")) * context + w("m_mix") * memory
    return context + (w("m_mix") * memory if arch.memory_mix == "scale" else memory)


def kv_columns(arch, head):
    kv_head = head // (arch.num_heads // arch.num_kv_heads)
    return slice(kv_head * arch.head_dim, (kv_head + 1) * arch.head_dim)


def memory_of(w, arch, ids, head):
    rows = w("m_proj")[ids][:, kv_columns(arch, head)]
    return rms(rows, w("m_norm"), arch.memory_norm_eps) if arch.memory_norm else rows


def attention(w, arch, x, ids, allowed, target):
    """`target` is where the memory enters, and None in a layer without a table."""
    width = arch.head_dim
    source = arch.value_source if target else "projection"
    heads = []
    for head in range(arch.num_heads):
        shared = kv_columns(arch, head)
        memory = memory_of(w, arch, ids, head) if target else None
        q, k = x @ w("q_proj")[head * width : (head + 1) * width].T, x @ w("k_proj")[shared].T
        q = mixed(arch, w, q, memory) if target == "query" else q
        scoring = mixed(arch, w, k, memory) if target == "key" else k
        if arch.qk_norm:
            q, scoring = rms(q, w("q_norm"), arch.norm_eps), rms(scoring, w("k_norm"), arch.norm_eps)
        q, scoring = rope(q, arch.rope_theta), rope(scoring, arch.rope_theta)
        v = (
            x @ w("v_proj")[shared].T
            if source == "projection"
            else {"key": k, "rotated_key": scoring, "none": 0}[source]
        )
        v = mixed(arch, w, v, memory) if target == "value" else v
        out = torch.softmax((q @ scoring.T / math.sqrt(width)).masked_fill(~allowed, -math.inf), dim=1) @ v
        heads.append(mixed(arch, w, out, memory) if target == "output" else out)
    out = torch.cat(heads, dim=1)
    if arch.gate:
        out = out * torch.sigmoid(x @ w("gate").T)
    return out @ w("o_proj").T


def read(weights, name, arch, embedding, outputs):
    """What a sublayer sees of the embedding and the outputs before it."""
    if arch.residual == "sum":
        return embedding + sum(outputs)
    size = arch.attnres_block_size
    sources = torch.stack([embedding, *(sum(outputs[i : i + size]) for i in range(0, len(outputs), size))])
    shares = torch.softmax(rms(sources, 1, arch.norm_eps) @ weights[f"model.{name}.weight"], dim=0)
    return (shares[..., None] * sources).sum(0)


def logits(weights, arch, ids, documents=None):
    """`documents` numbers each token's document, where they must not see each other."""
    allowed = allowed_pairs(len(ids), arch.window, documents or [0] * len(ids))
    embedding, outputs = weights["model.embeddings.weight"][ids], []
    for layer in range(arch.num_layers):

        def w(name, layer=layer):
            return weights[f"model.layers.{layer}.{name}.weight"]

        def attn(name):
            return w(f"attn.{name}")

        has_table = arch.attention == "memory" and (arch.memory_layers is None or layer in arch.memory_layers)
        target = arch.memory_target if has_table else None
        added = 0
        if target == "hidden":
            added = torch.cat([memory_of(attn, arch, ids, head) for head in range(arch.num_heads)], dim=1)
        h = read(weights, f"layers.{layer}.attn_res", arch, embedding, outputs) + added
        outputs.append(added + attention(attn, arch, rms(h, w("attn_norm"), arch.norm_eps), ids, allowed, target))
        x = rms(read(weights, f"layers.{layer}.mlp_res", arch, embedding, outputs), w("mlp_norm"), arch.norm_eps)
        gate = x @ w("mlp.gate_proj").T
        outputs.append((gate * torch.sigmoid(gate) * (x @ w("mlp.up_proj").T)) @ w("mlp.down_proj").T)
    h = read(weights, "final_res", arch, embedding, outputs)
    head = weights["model.embeddings.weight" if arch.tie_embeddings else "lm_head.weight"]
    return rms(h, weights["model.norm.weight"], arch.norm_eps) @ head.T
