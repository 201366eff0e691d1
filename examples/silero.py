"""Find the speech in a WAV file with Silero's voice activity model, as it is shipped.

    pip download --no-deps silero-vad && unzip -j silero_vad-*.whl silero_vad/data/silero_vad.onnx
    python examples/silero.py silero_vad.onnx recording.wav

The model is for one frame of 32 ms. As a layer, it takes the whole recording in one call.
"""

import argparse
import wave

import numpy as np

import lodtensor as lt

RATE, FRAME, CONTEXT = 16000, 512, 64  # a frame also sees the last samples of the one before
SPEECH_BEGINS, SPEECH_ENDS, SHORTEST_PAUSE = 0.5, 0.35, 0.1


def read(path):
    """The samples of a 16-bit WAV file, in one channel at the model's rate."""
    with wave.open(str(path)) as file:
        channels, width, rate, count = file.getparams()[:4]
        if width != 2:
            raise SystemExit(f"{path} has {8 * width}-bit samples, but must have 16-bit ones.")
        samples = np.frombuffer(file.readframes(count), "<i2").reshape(-1, channels).mean(1)
    if rate != RATE and len(samples):
        size = round(len(samples) * RATE / rate)
        samples = np.fft.irfft(np.fft.rfft(samples), size) * size / len(samples)
    return (samples / 32768).astype(np.float32)


def frames_of(samples):
    padded = np.pad(samples, (CONTEXT, FRAME - len(samples) % FRAME))
    return np.lib.stride_tricks.sliding_window_view(padded, CONTEXT + FRAME)[::FRAME]


def spans_of(probabilities):
    """The (start, end) of each stretch of speech, in seconds."""
    spans, is_speech = [], False
    for at, probability in enumerate(probabilities):
        start, end = at * FRAME / RATE, (at + 1) * FRAME / RATE
        is_speech = probability >= (SPEECH_ENDS if is_speech else SPEECH_BEGINS)
        if is_speech:
            goes_on = spans and start - spans[-1][1] < SHORTEST_PAUSE
            spans.append((spans.pop()[0] if goes_on else start, end))
    return spans


def main(model_path, *wav_paths):
    vad = lt.load_model(model_path).as_layer(state={"state": "stateN"}, fixed={"sr": RATE})
    frames = lt.LoDTensor.from_sequences([frames_of(read(path)) for path in wav_paths])
    (speech,), _ = vad({"input": frames})
    for path, probabilities in zip(wav_paths, speech.to_sequences(), strict=True):
        for start, end in spans_of(probabilities[:, 0]):
            print(f"{path}\t{start:.2f}\t{end:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("wav", nargs="+")
    arguments = parser.parse_args()
    main(arguments.model, *arguments.wav)
