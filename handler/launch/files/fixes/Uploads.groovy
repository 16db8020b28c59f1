package org.pytorch.serve

import groovy.transform.CompileStatic
import io.netty.buffer.CompositeByteBuf
import io.netty.channel.ChannelHandlerContext
import io.netty.handler.codec.DecoderResult
import io.netty.handler.codec.http.FullHttpMessage
import io.netty.handler.codec.http.HttpContent
import io.netty.handler.codec.http.HttpMessage
import io.netty.handler.codec.http.HttpObjectAggregator
import java.util.concurrent.atomic.AtomicLong
import org.pytorch.serve.http.ServiceUnavailableException

/** Gathers one connection's bodies. TorchServe bounds each body, but not how many are arriving at once. */
@CompileStatic
class Uploads extends HttpObjectAggregator {
    static final String REFUSAL = 'too many large requests are arriving at once: try again shortly'
    private static final long SMALL_BYTES = 64 << 10
    private static final AtomicLong BYTES = new AtomicLong()

    private long heldBytes

    Uploads(int maxBodyBytes) {
        super(maxBodyBytes)
    }

    /** A body fits if it is small or alone, or if all of them take at most a quarter of the heap's size. */
    static boolean isTooMuch(long size, long total) {
        size > SMALL_BYTES && total > size && 4 * total > Runtime.runtime.maxMemory()
    }

    @Override
    void handlerAdded(ChannelHandlerContext context) {
        super.handlerAdded(context)
        context.pipeline().addAfter(context.name(), null, new Connection())
    }

    /** The rest of a refused body is read and dropped, because a client reads no reply until it has sent it. */
    @Override
    protected void aggregate(FullHttpMessage request, HttpContent part) {
        int size = part.content().readableBytes()
        heldBytes += size
        if (isTooMuch(heldBytes, BYTES.addAndGet(size))) {
            request.decoderResult = DecoderResult.failure(new ServiceUnavailableException(REFUSAL))
        }
        if (request.decoderResult().isFailure()) {
            def body = (CompositeByteBuf) request.content()
            body.skipBytes(body.readableBytes()).discardReadComponents()
            release()
        }
        super.aggregate(request, part)
    }

    @Override
    protected void finishAggregation(FullHttpMessage request) {
        release()
        super.finishAggregation(request)
    }

    @Override
    protected void handleOversizedMessage(ChannelHandlerContext context, HttpMessage request) {
        release()
        super.handleOversizedMessage(context, request)
    }

    @Override
    void channelInactive(ChannelHandlerContext context) {
        release()
        super.channelInactive(context)
    }

    private void release() {
        BYTES.addAndGet(-heldBytes)
        heldBytes = 0
    }
}
